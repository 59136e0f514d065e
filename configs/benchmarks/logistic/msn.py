# MSN's logistic regression on CIFAR. Add labels=400 for its 4,000-label CIFAR-10 setup.
before_norm = True
normalize = True
intercept = False
l2 = [0.00025, 0.0025, 0.025, 0.075, 0.25, 2.5]
max_iter = 300
