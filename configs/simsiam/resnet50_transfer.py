# SimSiam's recipe for transfer to detection and segmentation.
_base_ = ['./resnet50.py']

optim_wrapper = dict(optimizer=dict(lr=0.5, weight_decay=1e-5))
train_cfg = dict(max_epochs=200)
