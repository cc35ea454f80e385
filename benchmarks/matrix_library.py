"""polyenc may run its linear layers on a quicker library than torch's default. A fair ratio gives peers the same."""


def give_peers_our_matrix_library():
    """For every model in this process. It changes nothing on a GPU, or where polyenc keeps the default."""
    from torch import nn

    from pretrain.model.cpu_kernels import limit_onednn_cache
    from pretrain.model.cpu_kernels.linear import QuickLinear

    limit_onednn_cache()
    nn.Linear.forward = QuickLinear.forward
