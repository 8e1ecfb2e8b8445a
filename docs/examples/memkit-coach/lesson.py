import coach
import memkit_coach
import torch

import memkit

memkit.register(memkit_coach.backend)
model = torch.nn.Sequential(torch.nn.Linear(8, 8192), torch.nn.GELU(), torch.nn.Linear(8192, 1)).cuda()
coach.teach(model, torch.rand(512, 1024, 8), rows=256)
