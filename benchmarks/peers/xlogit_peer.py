"""xlogit's logit on a long table. `scale.py` runs this in xlogit's own environment."""

import json
import sys
import time

import pandas as pd
from xlogit import MultinomialLogit

frame = pd.read_parquet(sys.argv[1])
names, times = [name for name in frame if name.startswith("x")], []
while len(times) < 3 and sum(times) < 10:
    start = time.perf_counter()
    model = MultinomialLogit()
    model.fit(frame[names], frame["chosen"], names, frame["option"], frame["task"], verbose=0)
    times.append(time.perf_counter() - start)
print(json.dumps({"seconds": min(times), "estimates": model.coeff_.tolist()}))
