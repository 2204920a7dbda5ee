"""Validates the `info["action_mask"]` of a user's env, and converts it to booleans shaped (env, action)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from cpid.core.errors import UserError

ACTION_MASK_KEY = "action_mask"


class ActionMaskFormat:
    """A mask has an entry for each action of a Discrete, or for each option of each choice of a MultiDiscrete.

    `size` is 0 for any other `action_space`.
    """

    def __init__(self, action_space: Space, env_name: str) -> None:
        self.choice_sizes: list[int] = []
        if isinstance(action_space, spaces.Discrete):
            self.choice_sizes = [int(action_space.n)]
        elif isinstance(action_space, spaces.MultiDiscrete):
            self.choice_sizes = action_space.nvec.ravel().tolist()
        self.size, self.choice_starts = sum(self.choice_sizes), np.cumsum([0, *self.choice_sizes[:-1]])
        self.subject = f'info["{ACTION_MASK_KEY}"] of {env_name}'

    def convert_masks(self, masks: Any, count: int) -> np.ndarray:
        """Return a new array (count, size). A tuple has a mask, or a batch of masks, for each choice."""
        if isinstance(masks, tuple) and len(self.choice_sizes) > 1 and not all(map(np.isscalar, masks)):
            if len(parts := list(_iterate_leaves(masks))) != len(self.choice_sizes):
                raise UserError(f"{self.subject} must have a mask for each of {len(self.choice_sizes)} choices")
            return np.hstack([self._convert_array(*pair, count) for pair in zip(parts, self.choice_sizes, strict=True)])
        is_sequence = isinstance(masks, list) or (isinstance(masks, np.ndarray) and masks.dtype == object)
        if is_sequence and len(masks) == count and not any(map(np.isscalar, masks)):
            return np.vstack([self.convert_masks(mask, 1) for mask in masks])
        return self._convert_array(masks, self.size, count)

    def _convert_array(self, mask: Any, size: int, count: int) -> np.ndarray:
        try:
            array = np.asarray(mask.tolist() if hasattr(mask, "detach") else mask)
        except ValueError:
            raise UserError(f"{self.subject} must be an array, or a tuple of one for each choice; got {mask}") from None
        if array.shape != (count, size) and (count > 1 or array.shape != (size,)):
            expected_shape = (count, size) if count > 1 else (size,)
            raise UserError(f"{self.subject} must have shape {expected_shape}, got shape {array.shape}")
        is_allowed = array.astype(bool)
        if array.dtype != bool and np.count_nonzero(array != is_allowed):
            raise UserError(f"{self.subject} must be 1 for an allowed action and 0 for any other, got {mask}")
        return is_allowed.reshape(count, size)

    def replace_empty_masks(self, masks: np.ndarray, may_be_empty: np.ndarray | bool) -> np.ndarray:
        """Allow every action in the rows of `masks` that leave a choice no option. Raise unless `may_be_empty`."""
        has_option = np.logical_or.reduceat(masks, self.choice_starts, axis=1)
        if np.count_nonzero(has_option) < has_option.size:
            if ((is_empty := ~has_option.all(axis=1)) & np.logical_not(may_be_empty)).any():
                scope = " for one of its choices" if len(self.choice_sizes) > 1 else ""
                raise UserError(f"{self.subject} allows no action{scope}, although the episode has not ended")
            masks[is_empty] = True
        return masks


def _iterate_leaves(masks: Any) -> Iterator[Any]:
    if isinstance(masks, tuple) and not all(map(np.isscalar, masks)):
        for mask in masks:
            yield from _iterate_leaves(mask)
    else:
        yield masks


class ActionMaskReader:
    """Reads the masks of an env's successive infos. The first reset determines whether it has any."""

    def __init__(self, mask_format: ActionMaskFormat) -> None:
        self.format = mask_format
        self.has_masks: bool | None = None if mask_format.size else False

    def read_masks(self, masks: Any, is_present: np.ndarray, is_final: np.ndarray | bool) -> np.ndarray | None:
        """Return a row for each entry of `is_present`, or None if the env has no masks.

        `masks` has those that are present. The last step of an episode, which `is_final` marks, needs none.
        """
        if not self.format.size:
            return None
        count = int(np.count_nonzero(is_present))
        if self.has_masks is None:
            self.has_masks = bool(count)
        if not self.has_masks:
            if count:
                raise self._create_presence_error("appeared, although the first reset had none")
            return None
        if count == len(is_present):
            return self.format.replace_empty_masks(self.format.convert_masks(masks, count), is_final)
        if not (is_present | is_final).all():
            raise self._create_presence_error("is missing from a step or reset, although the first reset had it")
        rows = np.ones((len(is_present), self.format.size), bool)
        if count:
            rows[is_present] = self.format.convert_masks(masks, count)
        return self.format.replace_empty_masks(rows, is_final)

    def read_single_mask(self, mask: Any, is_final: bool) -> np.ndarray | None:
        """Return the flat form of one env's `mask`, which is None if its info has none."""
        if self.has_masks is False and (mask is None or not self.format.size):
            return None
        is_absent = mask is None or (is_final and np.iterable(mask) and not list(mask))
        masks = self.read_masks(mask, np.array([not is_absent]), is_final)
        return None if masks is None else masks[0]

    def read_batched_masks(self, masks: Any, is_present: np.ndarray, rows: np.ndarray, is_final: Any) -> Any:
        """Return the masks of the sub-envs that the booleans `rows` select, from the entries of a vector env's info."""
        if masks is None or not self.format.size:
            is_present = np.zeros_like(rows)
        elif isinstance(masks, list) or (isinstance(masks, np.ndarray) and masks.dtype == object):
            if len(masks) != len(rows):
                raise UserError(f"{self.format.subject} must have a mask for each of {len(rows)} envs")
            is_present = is_present & np.array([mask is not None for mask in masks], bool)
            masks = [masks[index] for index in np.flatnonzero(is_present & rows)]
        else:
            masks = self.format.convert_masks(masks, len(rows))[is_present & rows]
        return self.read_masks(masks, is_present[rows], (rows & is_final)[rows])

    def _create_presence_error(self, problem: str) -> UserError:
        return UserError(f"{self.format.subject} {problem}; give it in the info of every reset and step, or of none")
