# Oxford Flowers. --data holds jpg/, imagelabels.mat and setid.mat.
train = dict(type='mmpretrain.Flowers102', split='trainval')
tuning = dict(train, split='val')
test = dict(train, split='test')
metric = 'mean_per_class'
