"""The same task from Python, with Paddle's own optimizer and loaders."""

import paddle
from spirals import Classifier, Spirals

from ppfleetx.config import resolve
from ppfleetx.core import EagerEngine

config = resolve(
    {
        "Global": {"global_batch_size": 64},
        "Engine": {"run_mode": "epoch", "logging_freq": 50, "save_load": {"output_dir": "output/script"}},
        "Model": {"width": 64, "classes": 3},
    }
)
paddle.seed(config.Global.seed)
module = Classifier(config)
optimizer = paddle.optimizer.AdamW(learning_rate=1e-2, parameters=module.parameters())
training = paddle.io.DataLoader(Spirals(size=2000, arms=3, seed=0), batch_size=64, shuffle=True)
held_out = paddle.io.DataLoader(Spirals(size=500, arms=3, seed=1), batch_size=64)

engine = EagerEngine(config, module, optimizer)
engine.fit(epoch=8, train_data_loader=training)
print(f"accuracy: {engine.evaluate(valid_data_loader=held_out)['accuracy']:.3f}")
