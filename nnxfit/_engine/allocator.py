from contextlib import contextmanager
@contextmanager
def keeping_freed_memory(x): yield
