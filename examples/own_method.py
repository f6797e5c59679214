"""A method of your own, for `--method examples/own_method.py:ShrunkenMeans`."""

import numpy as np


class ShrunkenMeans:
    """The nearest class mean by cosine, after pulling the means towards their centre."""

    def __init__(self, shrink: float = 0.5) -> None:
        self.shrink = shrink

    def fit(self, X: np.ndarray, y: np.ndarray) -> None:
        means = np.stack([X[y == label].mean(0) for label in np.unique(y)])
        means += self.shrink * (means.mean(0) - means)
        self.means = means / np.linalg.norm(means, axis=1, keepdims=True)

    def predict(self, X: np.ndarray) -> np.ndarray:
        return (X @ self.means.T).argmax(1)
