"""What a grading folder knows, and the table through which an instructor edits it."""
