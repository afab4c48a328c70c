"""Aids for running tasks, in a module that is quick to import."""


def evaluate(shared, expressions):
    return [eval(expression) for expression in expressions]


class InThisProcess:
    """An executor whose tasks a test can watch."""

    workers, is_distributed = 1, False

    def require(self, modules):
        pass

    def run(self, tasks):
        return ((task, task.function(*task.arguments)) for task in tasks)

    def on_every_worker(self, function):
        function()

    def on_every_node(self, function, *arguments):
        return {}

    def close(self):
        pass
