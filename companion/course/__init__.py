"""What an assignment's cells call: self-checks that explain what is off, and inputs for hidden tests.

Instructors release and grade assignments with the command `companion course`, which runs the sub-packages.
"""

from companion.course.checks.blocks import checking, experiment, unseen
from companion.course.checks.comparing import compare

__all__ = ["checking", "compare", "experiment", "unseen"]
