"""What students handed in: whose each file is, and where its answers are."""
