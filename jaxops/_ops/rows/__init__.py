"""Row-sparse training: an optimizer's step on only those rows of a table that a batch names."""
