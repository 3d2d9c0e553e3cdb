"""The "hvp" task: a gradient and a Hessian-vector product, for each library's own problem.

A worker loads only its own library, so each is imported where it is used.
"""


def with_dunnock(objective, data):
    v = objective.model.get_flat()
    return {"hvp": lambda n: objective.hvp(*data[n], v)}


def with_torch(module, loss):
    """One form, by double backward."""
    import torch

    weights = list(module.parameters())
    v = [each.detach().clone() for each in weights]

    def product(number):
        gradient = torch.autograd.grad(loss(number), weights, create_graph=True)
        return gradient, torch.autograd.grad(gradient, weights, v)

    return product


def with_jax(weights, loss, data):
    """A form for each way of nesting the two modes."""
    import jax

    def forward_over_reverse(f, weights, v):
        return jax.jvp(jax.grad(f), (weights,), (v,))

    def reverse_over_reverse(f, weights, v):
        gradient, pull = jax.vjp(jax.grad(f), weights)
        return gradient, pull(v)

    def reverse_over_forward(f, weights, v):
        return jax.grad(lambda w, v: jax.jvp(f, (w,), (v,))[1], (1, 0))(weights, v)

    def form(way):
        run = jax.jit(lambda weights, v, batch: way(lambda w: loss(w, *batch), weights, v))
        return lambda n: jax.block_until_ready(run(weights, v, data[n]))

    v = jax.tree.map(jax.numpy.copy, weights)
    ways = forward_over_reverse, reverse_over_reverse, reverse_over_forward
    return {way.__name__: form(way) for way in ways}
