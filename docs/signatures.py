"""Makes the API reference show a job as its callers see it, without importing ember."""

import griffe

OPTIONS = "Takes the [options of every job](../research.md#long-jobs) too."


class Jobs(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        if any(str(each.value).startswith("job(") for each in func.decorators):
            _, *own = func.parameters
            kinds = griffe.ParameterKind
            model = griffe.Parameter("model", annotation="Model", kind=kinds.positional_or_keyword)
            options = griffe.Parameter("options", kind=kinds.var_keyword)
            func.parameters = griffe.Parameters(model, *own, options)
            if func.docstring:
                func.docstring.value += f"\n\n{OPTIONS}"
