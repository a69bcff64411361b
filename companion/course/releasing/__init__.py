"""What is made from a source: the students' notebook, the solution, the key and the autograder."""
