# iNaturalist 2019. --data holds train_val2019/ and these two files.
train = dict(type='INaturalist', ann_file='train2019.json')
test = dict(train, ann_file='val2019.json')
