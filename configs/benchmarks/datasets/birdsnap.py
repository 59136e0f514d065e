# Birdsnap, published as links. --data holds train/ and test/, with a folder for
# each species.
train = dict(type='ImageFolder', root='train')
test = dict(train, root='test')
