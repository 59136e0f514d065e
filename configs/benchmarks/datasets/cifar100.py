# CIFAR-100. --data holds cifar-100-python/.
train = dict(type='mmpretrain.CIFAR100', split='train', download=False)
test = dict(train, split='test')
