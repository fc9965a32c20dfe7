# TRANSITIONAL
from torchtitan.parallel.stages import ScheduleFile as ScheduleFile
from torchtitan.parallel.stages import read_schedule as read_schedule
