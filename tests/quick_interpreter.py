"""Triton's interpreter rebinds all of `triton.language` at every call of a device function.

That is most of its time. Once for each source file in a launch does the same.
"""


def install():
    from triton.runtime import interpreter

    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    def patch_once(function):
        if function.__module__ in patched:
            return None  # only a launch's own call, which comes first, uses the result
        patched.add(function.__module__)
        return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once
