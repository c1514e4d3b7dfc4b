"""When a layer must really call PyG's `propagate`."""

from torch_geometric.nn import MessagePassing


def is_observed(layer: MessagePassing) -> bool:
    """Whether an explainer or a message-passing hook expects to see each edge's message."""
    return bool(
        layer._explain
        or layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
    )
