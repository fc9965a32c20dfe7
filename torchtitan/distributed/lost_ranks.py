# TRANSITIONAL
from torchtitan.distributed.failures import LostRank as LostRank
from torchtitan.distributed.failures import explaining_lost_ranks as explaining_lost_ranks
