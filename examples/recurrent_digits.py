"""Train a recurrent spiking network on digits that it sees one row at a time, round it for Loihi 2, and verify it.

No row alone tells the digit, and only the last step's voltages are read. Verifying needs Lava.
"""

import sys
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

import neurodnn as nd


class Reader(nn.Module):
    def __init__(self, neurons: int = 128) -> None:
        super().__init__()
        self.rows = nn.Linear(8, neurons)
        self.memory = nd.nn.LIF(decay=0.8, threshold=0.5, recurrent=neurons, learn_decay=True)
        self.scores = nn.Linear(neurons, 10)
        self.readout = nd.nn.LI(decay=0.8)

    def forward(self, images: Tensor) -> Tensor:
        rows = images.view(-1, 8, 8).transpose(0, 1)  # [time, N, pixels]
        return self.readout(self.scores(self.memory(self.rows(rows))))[-1]


def main() -> int:
    torch.manual_seed(0)
    data = nd.load_data("digits")
    augment = {"rotate": 10, "zoom": 0.15}
    model = nd.train(Reader(), data, epochs=60, batch_size=32, learning_rate=0.005, augment=augment, validation=0)
    x, y = map(torch.as_tensor, data.test)
    print(f"float accuracy    {(model(x).argmax(1) == y).float().mean():.2%}")
    net = nd.convert(model, data)
    print(f"integer accuracy  {nd.simulate(net, data).accuracy:.2%}  {net}")
    with TemporaryDirectory() as folder:
        nd.export(net, folder, format="lava")
        checked = nd.verify(folder)
    print(f"Lava              {checked.mismatches} mismatches in {checked.spikes:,} spikes")
    return int(checked.mismatches > 0)


if __name__ == "__main__":
    sys.exit(main())
