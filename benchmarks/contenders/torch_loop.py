"""A plain PyTorch loop that logs nothing. If it scores, it keeps the best weights.

On an accelerator it has autocast, channels last, fused Adam, and pinned batches, as a DataLoader gives them.
"""

import torch
from jobs import Kind
from models.in_torch import build  # noqa: F401


def tensors(batches):
    for inputs, labels in batches:
        yield torch.from_numpy(inputs), torch.from_numpy(labels).long()


def on_accelerator(model, objective, compiled):
    """Moves the model, and returns the objective in bfloat16 for batches on the host."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    model.to(device, memory_format=torch.channels_last)

    def in_bfloat16(inputs, labels):
        with torch.autocast(device, torch.bfloat16):
            return objective(inputs, labels)

    loss_of = torch.compile(in_bfloat16) if compiled else in_bfloat16
    return lambda *batch: loss_of(*(x.to(device, non_blocking=True) for x in batch))


@torch.no_grad()
def accuracy(model, job, test):
    batches = tensors(job.shuffled_batches(test, epoch=0))
    return sum(int((model(inputs).argmax(-1) == labels).sum()) for inputs, labels in batches) / len(test[0])


def train(model, job, data, test, tick, compiled=False):
    def objective(inputs, labels):
        logits = model(inputs)
        if labels.ndim > 1:
            logits, labels = logits.flatten(0, -2), labels.flatten()
        return torch.nn.functional.cross_entropy(logits, labels)

    accelerated = job.kind is Kind.ACCELERATOR
    loss_of = on_accelerator(model, objective, compiled) if accelerated else objective
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.Adam(trained, job.learning_rate, fused=accelerated or None)
    if job.kind is not Kind.WHOLE:
        batches = list(tensors(job.batches(data)))
    if accelerated and torch.cuda.is_available():
        batches = [[x.pin_memory() for x in batch] for batch in batches]

    metrics, best = {}, 0.0
    tick()
    for epoch in range(job.epochs):
        if job.kind is Kind.WHOLE:
            batches = tensors(job.shuffled_batches(data, epoch))
        losses = []
        for inputs, labels in batches:
            optimizer.zero_grad()
            loss = loss_of(inputs, labels)
            loss.backward()
            optimizer.step()
            if accelerated:
                losses.append(loss.detach())
        if accelerated:
            metrics["train/loss"] = torch.stack(losses).mean().item()  # waits for the device
        tick()
        if test is not None:
            metrics["test/accuracy"] = accuracy(model, job, test)
            if metrics["test/accuracy"] > best:
                best = metrics["test/accuracy"]
                torch.save(model.state_dict(), "best.pt")
    return metrics
