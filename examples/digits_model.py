"""An ordinary PyTorch model, as a user would bring it. Run this file to train it and save its weights and data."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

MEAN, STD = 0.3, 0.4


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm, self.scores = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(functional.max_pool2d(self.norm(self.conv(x)).relu(), 2).flatten(1))


def main() -> None:
    torch.manual_seed(0)
    digits, model = load_digits(), Net()
    x, y = np.float32(digits.images[:, None] / 16), digits.target
    np.savez("digits.npz", x_train=x[:1400], y_train=y[:1400], x_test=x[1400:], y_test=y[1400:])
    inputs, labels = torch.tensor((x[:1400] - MEAN) / STD), torch.tensor(y[:1400])
    optimiser = torch.optim.Adam(model.parameters(), 0.005)
    for batch in torch.randint(1400, (300, 64)):
        optimiser.zero_grad()
        functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimiser.step()
    torch.save(model.state_dict(), "digits.pt")


if __name__ == "__main__":
    main()
