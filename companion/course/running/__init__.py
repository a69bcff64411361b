"""Running a notebook's code and the source's tests, in a kernel with limits."""
