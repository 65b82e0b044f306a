"""The C API as Python objects. Importing this package loads neither torch nor the library."""
