"""The operators, one family a file. They work on stages and never import the `Dataset` facade."""
