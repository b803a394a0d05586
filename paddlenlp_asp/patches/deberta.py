"""Fixes DeBERTa-v2's attention. PaddleNLP's gives NaN for a padded batch, and does not become a graph."""

import math

import paddle
from paddle import nn
from paddlenlp.transformers.deberta_v2.modeling import DisentangledSelfAttention


def fix_deberta(model: nn.Layer) -> None:
    """Give each of the model's DeBERTa attention layers the forward pass of this file."""
    for layer in model.sublayers():
        if type(layer) is DisentangledSelfAttention:
            layer.__class__ = _Attention


class _Attention(DisentangledSelfAttention):
    """Adds to the scores of content against content those of content against relative position."""

    def forward(
        self,
        hidden_states: paddle.Tensor,
        attention_mask: paddle.Tensor,
        output_attentions: bool = False,
        query_states: paddle.Tensor | None = None,
        relative_pos: paddle.Tensor = None,
        rel_embeddings: paddle.Tensor = None,
    ) -> paddle.Tensor | tuple[paddle.Tensor, paddle.Tensor]:
        if query_states is None:
            query_states = hidden_states
        queries = self._by_head(self.query_proj(query_states))
        keys = self._by_head(self.key_proj(hidden_states))
        values = self._by_head(self.value_proj(hidden_states))
        # c2p is the content of a query against the position of a key, and p2c the other way round.
        terms = [term for term in ("c2p", "p2c") if term in self.pos_att_type]
        # Scaling first keeps the scores within float16.
        scale = 1 / math.sqrt(self.attention_head_size * (1 + len(terms)))
        scores = paddle.matmul(queries * scale, keys, transpose_y=True)
        if self.relative_attention:
            table = self.pos_dropout(rel_embeddings).unsqueeze(0)
            if "c2p" in terms:
                project = self.key_proj if self.share_att_key else self.pos_key_proj
                scores += self._by_distance(queries, project(table) * scale, relative_pos[0])
            if "p2c" in terms:
                project = self.query_proj if self.share_att_key else self.pos_query_proj
                key_scores = self._by_distance(keys, project(table) * scale, -relative_pos[0])
                scores += key_scores.transpose([0, 1, 3, 2])
        scores += ((attention_mask.astype("float32") - 1) * 1e4).astype(scores.dtype)
        weights = self.dropout(nn.functional.softmax(scores))
        result = paddle.matmul(weights, values).transpose([0, 2, 1, 3]).reshape([0, 0, self.all_head_size])
        return (result, weights) if output_attentions else result

    def _by_head(self, states: paddle.Tensor) -> paddle.Tensor:
        """Turn `[batch, length, hidden]` into `[batch, heads, length, head size]`."""
        heads = states.reshape([0, 0, self.num_attention_heads, self.attention_head_size])
        return heads.transpose([0, 2, 1, 3])

    def _by_distance(
        self, content: paddle.Tensor, table: paddle.Tensor, distances: paddle.Tensor
    ) -> paddle.Tensor:
        """Multiply each token's `content` by the row of `table` for its distance to each other token."""
        span = self.pos_ebd_size
        products = paddle.matmul(content, self._by_head(table), transpose_y=True)
        rows = paddle.ones_like(distances).cumsum(0) - 1
        indices = rows * (2 * span) + (distances + span).clip(0, 2 * span - 1)
        scores = paddle.gather(products.flatten(2), indices.flatten(), axis=2)
        return scores.reshape([0, 0, content.shape[2], distances.shape[1]])
