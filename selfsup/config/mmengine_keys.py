"""Translating MMEngine's config keys to selfsup's, so that each setting has one form.

An unsupported value raises an error that names its key. Translating a config a second
time changes nothing.
"""

from collections.abc import Mapping
from typing import Any

from selfsup.config.merge import merge_config
from selfsup.config.type_names import with_type_names
from selfsup.errors import UserError, check_choice, check_count, check_flag

Values = dict[str, Any]

_AMP_DTYPES = {None: 'amp', 'bfloat16': 'bf16', 'float16': 'fp16'}
_LOOPS = {'EpochBasedTrainLoop': True, 'IterBasedTrainLoop': False}
_DEFAULT_VAL_INTERVALS = {True: 1, False: 1000}  # MMEngine's, by `by_epoch`
_BUILT_IN_SAMPLERS = ('DefaultSampler', 'InfiniteSampler')


def translate(values: Values) -> Values:
    """Return a config's values with MMEngine's keys replaced by selfsup's."""
    values = with_type_names(values)
    _pop_fixed_option(
        values,
        'default_scope',
        'selfsup',
        "Refer to mmpretrain's components as 'mmpretrain.NAME'.",
    )
    for section in ('optim_wrapper', 'train_dataloader', 'train_cfg', 'randomness'):
        if not isinstance(values.get(section, {}), dict):
            raise UserError(f'{section} must be a dict, not {values[section]!r}.')
    _translate_resume(values)
    _translate_optim_wrapper(values)
    _translate_auto_scale_lr(values)
    _translate_train_dataloader(values.get('train_dataloader', {}))
    _translate_validation(values, _translate_train_cfg(values.get('train_cfg', {})))
    _translate_test(values)
    _pop_fixed_option(
        values.get('randomness', {}),
        'randomness.diff_rank_seed',
        False,
        'Each image already has its own seed, on any number of ranks.',
    )
    return values


def _pop_fixed_option(
    section: Values, key: str, supported: Any, advice: str = ''
) -> None:
    """Remove `key` from `section`, and raise unless it is unset or `supported`."""
    value = section.pop(key.rpartition('.')[2], None)
    if isinstance(value, Mapping) and list(value) == ['type']:
        value = value['type']
    if value not in (None, supported):
        raise UserError(
            f'{key}={value!r} is not supported, only {supported!r}. {advice}'.strip()
        )


def _translate_resume(values: Values) -> None:
    if values.get('resume') is True and values.get('load_from'):
        values['resume'] = values.pop('load_from')


def _translate_optim_wrapper(values: Values) -> None:
    wrapper = values.get('optim_wrapper', {})
    kind = wrapper.pop('type', 'OptimWrapper')
    check_choice('optim_wrapper.type', kind, ['OptimWrapper', 'AmpOptimWrapper'])
    if kind == 'AmpOptimWrapper':
        _pop_fixed_option(wrapper, 'optim_wrapper.loss_scale', 'dynamic')
        dtype = wrapper.pop('dtype', None)
        dtype = dtype and str(dtype).removeprefix('torch.')
        check_choice('optim_wrapper.dtype', dtype or 'float16', ['bfloat16', 'float16'])
        values['precision'] = _AMP_DTYPES[dtype]
    _pop_fixed_option(
        wrapper,
        'optim_wrapper.constructor',
        'DefaultOptimWrapperConstructor',
        'For layer-wise decay, set optim_wrapper.layer_decay.',
    )
    if 'clip_grad' in wrapper:
        clip = dict(wrapper.pop('clip_grad') or dict(max_norm=None))
        _pop_fixed_option(clip, 'optim_wrapper.clip_grad.type', 'norm')
        _pop_fixed_option(clip, 'optim_wrapper.clip_grad.norm_type', 2)
        for key in clip:
            check_choice('key of optim_wrapper.clip_grad', key, ['max_norm'])
        if not clip:
            raise UserError('optim_wrapper.clip_grad needs max_norm.')
        wrapper['max_grad_norm'] = clip['max_norm']
        if 'clip_each' in wrapper:
            wrapper['clip_each'] = False
    counts = wrapper.pop('accumulative_counts', 1)
    check_count('optim_wrapper.accumulative_counts', counts)
    if counts > 1:
        # MMEngine accumulates several batches, while `accumulate` splits one batch.
        loader = values.setdefault('train_dataloader', {})
        check_count('train_dataloader.batch_size', loader.get('batch_size'))
        if values.get('accumulate', 1) != 1:
            raise UserError('Set accumulate or accumulative_counts, but not both.')
        loader['batch_size'] *= counts
        values['accumulate'] = counts


def _translate_auto_scale_lr(values: Values) -> None:
    scaling = values.get('auto_scale_lr')
    if isinstance(scaling, dict) and 'enable' in scaling:
        check_flag('auto_scale_lr.enable', enable := scaling.pop('enable'))
        if not enable:
            scaling['rule'] = 'none'
        elif scaling.get('rule', 'none') == 'none':
            scaling['rule'] = 'linear'


def _drop_builtin_loader_options(loader: Values, name: str, training: bool) -> None:
    """Remove the `DataLoader` options whose behaviour selfsup's loader has built in."""
    for key in ('persistent_workers', 'pin_memory'):  # These only affect speed.
        loader.pop(key, None)
    _pop_fixed_option(loader, f'{name}.drop_last', training)
    _pop_fixed_option(loader, f'{name}.collate_fn', 'default_collate')
    sampler = loader.get('sampler')
    if isinstance(sampler, dict) and sampler.get('type') in _BUILT_IN_SAMPLERS:
        del loader['sampler'], sampler['type']
        if training:
            _pop_fixed_option(sampler, f'{name}.sampler.shuffle', True)
        for key in sampler:
            check_choice(f'key of {name}.sampler', key, ['shuffle'])


def _translate_train_dataloader(loader: Values) -> None:
    _drop_builtin_loader_options(loader, 'train_dataloader', training=True)
    dataset = loader.get('dataset')
    if isinstance(dataset, dict) and dataset.get('data_root'):
        dataset.pop('root', None)  # The user set `data_root`; `root` is inherited.


def _translate_train_cfg(train_cfg: Values) -> bool:
    """Remove the loop's type, and return whether the run counts in epochs."""
    by_epoch = train_cfg.pop('by_epoch', None)
    if (loop := train_cfg.pop('type', None)) is not None:
        check_choice('train_cfg.type', loop, _LOOPS)
        by_epoch = _LOOPS[loop]
    has_iters = train_cfg.get('max_iters') is not None
    if by_epoch is not None and by_epoch == has_iters:
        raise UserError(
            'train_cfg must set max_iters for an iteration-based loop, and must not '
            'set it for an epoch-based loop.'
        )
    if has_iters:
        train_cfg.pop('max_epochs', None)  # It comes from a base config.
    return not has_iters


def _scoring_options(values: Values, mode: str) -> Values:
    """Convert `<mode>_dataloader` and `<mode>_evaluator` to `MonitorHook` options.

    `mode` is 'val' or 'test'.
    """
    name = f'{mode}_dataloader'
    loader = values.pop(name, None) or {}
    if not isinstance(loader, dict):
        raise UserError(f'{name} must be a dict(dataset=...), not {loader!r}.')
    _drop_builtin_loader_options(loader, name, training=False)
    for key in loader:
        check_choice(f'key of {name}', key, ['dataset', 'batch_size', 'num_workers'])
    if 'dataset' in loader:
        loader['val_data'] = loader.pop('dataset')
    if (metrics := values.pop(f'{mode}_evaluator', None)) is not None:
        loader['metrics'] = metrics if isinstance(metrics, list | tuple) else [metrics]
    return loader


def _translate_validation(values: Values, by_epoch: bool) -> None:
    loop = dict(values.pop('val_cfg', None) or {})
    _pop_fixed_option(loop, 'val_cfg.type', 'ValLoop')
    if loop:
        key = next(iter(loop))
        raise UserError(f'val_cfg.{key} is not supported. See default_hooks.monitor.')
    options, train_cfg = _scoring_options(values, 'val'), values.get('train_cfg', {})
    hooks = values['default_hooks'] = values.get('default_hooks') or {}
    monitor = hooks.get('monitor')
    if 'val_data' in options and (monitor or {}).get('interval', 'auto') == 'auto':
        train_cfg.setdefault('val_interval', _DEFAULT_VAL_INTERVALS[by_epoch])
    if 'val_interval' in train_cfg:
        options |= dict(interval=train_cfg.pop('val_interval'), by_epoch=by_epoch)
    if 'val_begin' in train_cfg:
        options |= dict(begin=train_cfg.pop('val_begin'), by_epoch=by_epoch)
    if monitor or 'val_data' in options:
        hooks['monitor'] = merge_config(
            dict(type='MonitorHook') | (monitor or {}), options
        )


def _translate_test(values: Values) -> None:
    loop = dict(values.pop('test_cfg', None) or {})
    _pop_fixed_option(loop, 'test_cfg.type', 'TestLoop')
    if options := merge_config(loop, _scoring_options(values, 'test')):
        values['test_cfg'] = options
