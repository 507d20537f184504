from .errors import BayesGpuaError as BayesGpuaError
from .errors import ChoiceDataError as ChoiceDataError
from .errors import FitFileError as FitFileError
from .errors import FitWarning as FitWarning
from .errors import FormulaError as FormulaError
from .errors import ModelError as ModelError
from .errors import NotIdentifiedError as NotIdentifiedError
