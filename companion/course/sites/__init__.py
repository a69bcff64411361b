"""Course sites: the names that they give to files, and the tables that they take back."""
