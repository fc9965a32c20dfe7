# TRANSITIONAL
Mixture = list
