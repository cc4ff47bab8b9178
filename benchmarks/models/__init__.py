"""The jobs' models, with a module for each library. A model is built from its job's `data` and `sizes`."""


def residual_blocks(widths):
    """Each block's input channels, output channels and stride."""
    for inputs, outputs in zip((widths[0], *widths), widths, strict=False):
        yield inputs, outputs, 1 + (inputs != outputs)


def bottlenecks(width, depths):
    """Each block's input channels, inner channels and stride. It puts out four times its inner channels."""
    inputs = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            yield inputs, width << stage, 2 if stage and not block else 1
            inputs = 4 * width << stage
