"""How many numbers one layer keeps, for `size`: for each token, or in its state."""

from dataclasses import dataclass

from minitransformer.checkpoints.settings import Settings, size


@dataclass(frozen=True)
class Vectors:
    """What an attention layer keeps for each token: in each head, a vector of each width."""

    heads: int
    widths: tuple[int, ...]
    is_latent: bool = False


def grouped(settings: Settings) -> Vectors:
    """A key and a value in each KV head. Several query heads may share one KV head."""
    width = size(settings, "head_dim") if settings.get("head_dim") else _even_width(settings)
    return Vectors(_kv_heads(settings), (width, width))


def grouped_evenly(settings: Settings) -> Vectors:
    """The same, for models that take no notice of `head_dim`."""
    return grouped(settings | {"head_dim": None})


def ungrouped(settings: Settings) -> Vectors:
    """Every query head has a key and a value of its own."""
    return grouped_evenly(settings | {"num_key_value_heads": None})


def ungrouped_any_width(settings: Settings) -> Vectors:
    """The same, with heads as wide as `head_dim`."""
    return grouped(settings | {"num_key_value_heads": None})


def multi_query(settings: Settings) -> Vectors:
    """One KV head for all queries, or one for each."""
    heads = 1 if settings.get("multi_query", True) else None
    return grouped_evenly(settings | {"num_key_value_heads": heads})


def falcon(settings: Settings) -> Vectors:
    if not settings.get("new_decoder_architecture"):
        return multi_query(settings)
    return grouped_evenly(settings | {"num_key_value_heads": settings.get("num_kv_heads")})


def chatglm(settings: Settings) -> Vectors:
    is_grouped = settings.get("multi_query_attention")
    heads = size(settings, "multi_query_group_num" if is_grouped else "num_attention_heads")
    width = size(settings, "kv_channels")  # which also refuses the first ChatGLM, a different model
    return Vectors(heads, (width, width))


def narrow_values(settings: Settings) -> Vectors:
    return Vectors(_kv_heads(settings), (size(settings, "head_dim"), size(settings, "v_head_dim")))


def latent(settings: Settings) -> Vectors:
    width = size(settings, "kv_lora_rank") + size(settings, "qk_rope_head_dim", minimum=0)
    return Vectors(1, (width,), is_latent=True)


def _kv_heads(settings: Settings) -> int:
    is_grouped = settings.get("num_key_value_heads") is not None
    return size(settings, "num_key_value_heads" if is_grouped else "num_attention_heads")


def _even_width(settings: Settings) -> int:
    heads = size(settings, "num_attention_heads")
    return size(settings, "hidden_size", minimum=heads) // heads


# States. Each layer has a short convolution too, and must remember that one's last inputs.


def convolution(settings: Settings) -> int:
    return _last_inputs(size(settings, "hidden_size"), size(settings, "conv_L_cache"))


def delta_net(settings: Settings) -> int:
    """A matrix for each value head. Queries, keys and values all go through the convolution."""
    key_width = size(settings, "linear_key_head_dim")
    keys = size(settings, "linear_num_key_heads") * key_width
    values = size(settings, "linear_num_value_heads") * size(settings, "linear_value_head_dim")
    kernel = size(settings, "linear_conv_kernel_dim")
    return key_width * values + _last_inputs(2 * keys + values, kernel)


def kimi_delta(settings: Settings) -> int:
    """The same, with keys and values of one shape."""
    heads, width = size(settings, "linear_num_heads"), size(settings, "linear_head_dim")
    kernel = size(settings, "linear_conv_kernel_dim")
    return heads * width * width + _last_inputs(3 * heads * width, kernel)


def mamba(settings: Settings) -> int:
    """`state_size` numbers for each channel."""
    channels, kernel = _mamba_channels(settings), size(settings, "conv_kernel")
    return channels * size(settings, "state_size") + _last_inputs(channels, kernel)


def mamba2(settings: Settings) -> int:
    """The same, but two more vectors for each group of channels go through the convolution."""
    more = 2 * size(settings, "n_groups") * size(settings, "state_size")
    return mamba(settings) + _last_inputs(more, size(settings, "conv_kernel"))


def nemotron_mamba(settings: Settings) -> int:
    channels = size(settings, "mamba_num_heads") * size(settings, "mamba_head_dim")
    return mamba2(settings | {"mamba_d_ssm": channels})


def _mamba_channels(settings: Settings) -> int:
    if settings.get("mamba_d_ssm") is not None:
        return size(settings, "mamba_d_ssm")
    return size(settings, "expand") * size(settings, "hidden_size")


def _last_inputs(channels: int, kernel: int) -> int:
    """The next token brings the newest of a kernel's inputs, so one fewer is kept."""
    return channels * (kernel - 1)
