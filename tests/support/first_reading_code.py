"""The code that files in pinned/first-reading need, which no file stores."""

#: By a file's name, a function that returns further arguments for `replay`, such as `experiment`.
CODE = {}
