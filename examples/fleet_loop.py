"""A Fleet loop of your own, with 2:4 weights, bf16 and sharding. Start it with paddle.distributed.launch."""

from paddlenlp_asp import check_sparsity, distributed_optimizer, enable_cpu_parallel, prune_model

# isort: split
import paddle
from paddle import nn
from paddle.distributed import fleet

enable_cpu_parallel()  # does nothing on a GPU
strategy = fleet.DistributedStrategy()
strategy.asp = True
ranks = paddle.distributed.get_world_size()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": ranks}
fleet.init(is_collective=True, strategy=strategy)

network = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
optimizer = paddle.optimizer.AdamW(3e-3, parameters=network.parameters())
network, optimizer = paddle.amp.decorate(network, optimizer, level="O2", dtype="bfloat16")
model = fleet.distributed_model(network) if ranks > 1 else network
optimizer = distributed_optimizer(optimizer, strategy)
prune_model(network)

paddle.seed(fleet.worker_index())
for step in range(201):
    inputs = paddle.randn([64, 32])
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        loss = nn.functional.mse_loss(model(inputs).astype("float32"), inputs)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    if step % 100 == 0:
        print(f"step {step}: loss {float(loss):.3f}, 2:4: {check_sparsity(network[0].weight)}")
