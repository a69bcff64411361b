"""The instructor's commands on a grading folder, and the pages that they write."""
