from stability_gap import Hook


class Ascend(Hook):
    def on_task_start(self, context):
        if context.task == 2:
            context.model[-1].bias.data += 100 * context.model[-1].bias.grad
