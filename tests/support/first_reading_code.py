"""The code that files in pinned/first-reading need, which no file stores."""

import ember


def double_the_last_row(event, values):
    values[-1] *= 2


#: By a file's name, a function that returns further arguments for `replay`, such as `experiment`.
CODE = {
    "hook-in-each-piece": lambda: {"experiment": ember.hook("0:after_mlp", double_the_last_row)},
}
