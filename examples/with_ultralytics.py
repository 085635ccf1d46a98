"""Has Ultralytics take `batch=-1` from memfit: python with_ultralytics.py DATA.yaml"""

import sys
from typing import Any

import memfit
import torch
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer

# In one image, after mosaic has joined four.
MOST_BOXES = 40


class Trainer(DetectionTrainer):
    def auto_batch(self) -> int:
        def loss(outputs: Any, images: torch.Tensor) -> torch.Tensor:
            owners = torch.arange(len(images)).repeat_interleave(MOST_BOXES)
            boxes = torch.full((len(owners), 4), 0.5)
            return self.model.loss({"batch_idx": owners, "cls": owners * 0, "bboxes": boxes}, outputs)[
                0
            ].sum()

        optimizer = torch.optim.AdamW(self.model.parameters())
        return memfit.check_train_batch_size(
            self.model, self.args.imgsz, self.amp, optimizer=optimizer, loss=loss
        )


model = YOLO("yolov8n.yaml")
model.train(
    trainer=Trainer, data=sys.argv[1], batch=-1, imgsz=320, epochs=1, amp=False, workers=0, plots=False
)
print(f"trained with batch size {model.trainer.batch_size}")
