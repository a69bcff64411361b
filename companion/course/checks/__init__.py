"""What a student's cells call: self-checks, and inputs for hidden tests."""
