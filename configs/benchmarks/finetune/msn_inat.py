# MSN's fine-tuning on iNaturalist 2018 and 2019.
_base_ = ['msn.py']

lr = 1e-4
epochs = 300
drop_path_rate = 0.1
layer_decay = 1.0  # The paper gives a layer decay only for ImageNet.
