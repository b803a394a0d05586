"""Fixes DeBERTa-v2's attention. PaddleNLP's gives NaN for a padded batch, and does not become a graph."""

import math
from typing import Any

import paddle
from paddle import nn
from paddlenlp.transformers.deberta_v2.modeling import DisentangledSelfAttention


def fix_deberta(model: nn.Layer) -> None:
    for layer in model.sublayers():
        if type(layer) is DisentangledSelfAttention:
            layer.__class__ = _Attention


class _Attention(DisentangledSelfAttention):
    def forward(
        self,
        hidden_states: paddle.Tensor,
        attention_mask: paddle.Tensor,
        output_attentions: bool = False,
        query_states: Any = None,
        relative_pos: Any = None,
        rel_embeddings: Any = None,
    ) -> Any:
        queries = self._by_head(self.query_proj(hidden_states if query_states is None else query_states))
        keys, values = (
            self._by_head(self.key_proj(hidden_states)),
            self._by_head(self.value_proj(hidden_states)),
        )
        kinds = [kind for kind in ("c2p", "p2c") if kind in self.pos_att_type]
        # Scaling first keeps the scores within float16.
        scale = 1 / math.sqrt(self.attention_head_size * (1 + len(kinds)))
        scores = paddle.matmul(queries * scale, keys, transpose_y=True)
        if self.relative_attention:
            table = self.pos_dropout(rel_embeddings).unsqueeze(0)
            if "c2p" in kinds:
                project = self.key_proj if self.share_att_key else self.pos_key_proj
                scores = scores + self._by_distance(queries, project(table) * scale, relative_pos[0])
            if "p2c" in kinds:
                project = self.query_proj if self.share_att_key else self.pos_query_proj
                of_keys = self._by_distance(keys, project(table) * scale, -relative_pos[0])
                scores = scores + of_keys.transpose([0, 1, 3, 2])
        scores = scores + ((attention_mask.astype("float32") - 1) * 1e4).astype(scores.dtype)
        weights = self.dropout(nn.functional.softmax(scores))
        result = paddle.matmul(weights, values).transpose([0, 2, 1, 3]).reshape([0, 0, self.all_head_size])
        return (result, weights) if output_attentions else result

    def _by_head(self, states: paddle.Tensor) -> paddle.Tensor:
        return states.reshape([0, 0, self.num_attention_heads, self.attention_head_size]).transpose(
            [0, 2, 1, 3]
        )

    def _by_distance(
        self, content: paddle.Tensor, table: paddle.Tensor, distances: paddle.Tensor
    ) -> paddle.Tensor:
        """Multiply each token's `content` by the row of `table` for its distance to each other token."""
        span, products = self.pos_ebd_size, paddle.matmul(content, self._by_head(table), transpose_y=True)
        rows = paddle.ones_like(distances).cumsum(0) - 1
        places = rows * (2 * span) + (distances + span).clip(0, 2 * span - 1)
        found = paddle.gather(products.flatten(2), places.flatten(), axis=2)
        return found.reshape([0, 0, content.shape[2], distances.shape[1]])
