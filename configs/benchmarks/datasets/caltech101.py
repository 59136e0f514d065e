# Caltech-101. --data holds 101_ObjectCategories/, and in meta/ the lists train.txt and
# test.txt, with `path label` lines. The set has no official split.
train = dict(type='mmpretrain.Caltech101', split='train')
test = dict(train, split='test')
metric = 'mean_per_class'
