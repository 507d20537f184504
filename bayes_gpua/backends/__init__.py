"""Every use of PyTensor's, nutpie's and JAX's internals."""

from bayes_gpua.io.cache_directories import redirect_unwritable_caches

redirect_unwritable_caches()
