"""A task for workers, in a module that is quick to import."""


def evaluate(shared, expressions):
    return [eval(expression) for expression in expressions]
