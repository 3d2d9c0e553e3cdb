"""Running graphs: executables, the code cache, the thread pool, and arrays in and out."""
