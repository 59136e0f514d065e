# Stanford Cars. --data holds car_ims/ and cars_annos.mat.
train = dict(type='mmpretrain.StanfordCars', split='train')
test = dict(train, split='test')
