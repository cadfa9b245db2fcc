"""The shells that give a traced policy the interface of rsl_rl's TorchScript exports."""

from typing import Any

from torch import Tensor, nn


class Stateless(nn.Module):
    def __init__(self, traced: Any) -> None:
        super().__init__()
        self.traced = traced

    def forward(self, obs: Tensor) -> Tensor:
        actions = self.traced(obs.reshape(-1, obs.shape[-1]))[0]
        return actions.reshape(obs.shape[:-1] + actions.shape[1:])

    def reset(self) -> None:
        pass


class WithImages(Stateless):
    def forward(self, obs: Tensor, images: list[Tensor]) -> Tensor:  # type: ignore[override]
        return self.traced(obs, images)[0]


class WithHidden(Stateless):
    hidden_state: Tensor

    def forward(self, obs: Tensor) -> Tensor:
        action, h = self.traced(obs, self.hidden_state)
        self.hidden_state.copy_(h)
        return action

    def reset(self) -> None:
        self.hidden_state.zero_()


class WithHiddenAndCell(WithHidden):
    cell_state: Tensor

    def forward(self, obs: Tensor) -> Tensor:
        action, h, c = self.traced(obs, self.hidden_state, self.cell_state)
        self.hidden_state.copy_(h)
        self.cell_state.copy_(c)
        return action

    def reset(self) -> None:
        self.hidden_state.zero_()
        self.cell_state.zero_()
