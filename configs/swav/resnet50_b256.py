# SwAV at a batch of 256 for 200 epochs, with a queue.
_base_ = ['./resnet50.py']

model = dict(queue_size=3840, queue_from_epoch=15)
train_dataloader = dict(batch_size=256)
train_cfg = dict(max_epochs=200)
micro_batch = 256
optim_wrapper = dict(optimizer=dict(lr=0.6))
param_scheduler = dict(lr=dict(warmup_epochs=0))
