"""An ordinary PyTorch image classifier. Kill it, run it again with any number of workers, and it goes on exactly.

    python examples/image_classifier.py shapes                # makes up some pictures, if there is no such folder
    python examples/image_classifier.py photos --workers 4    # photos/cat/1.jpg, photos/dog/2.jpg, ...

All that ckptds adds is the import of `DataLoader` and the checkpoint calls. However often a run is killed, it ends with
the same weights, bit for bit. It needs ckptds[torch] and pillow.
"""

import argparse
import random
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import nn
from torch.utils.data import Dataset, WeightedRandomSampler

from ckptds import CheckpointStore, GlobalRandom
from ckptds.integrations.torch import DataLoader

SIDE = 32


class ImageFolder(Dataset):
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(root.glob("*/*.jp*g")), transform
        self.classes = sorted({path.parent.name for path in self.paths})
        self.labels = [self.classes.index(path.parent.name) for path in self.paths]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return self.transform(image.convert("RGB")), self.labels[index]


def augment(image):
    """It draws from all three global generators."""
    left, top = np.random.randint(0, 9, 2)
    image = image.resize((SIDE + 8, SIDE + 8)).crop((left, top, left + SIDE, top + SIDE))
    if random.random() < 0.5:
        image = ImageOps.mirror(image)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
    return pixels + 0.05 * torch.randn_like(pixels)


def mixup(samples):
    """Blends each picture with another of its batch."""
    images, labels = torch.stack([image for image, _ in samples]), torch.tensor([label for _, label in samples])
    others, share = torch.randperm(len(samples)), float(np.random.beta(0.2, 0.2))
    return share * images + (1 - share) * images[others], labels, labels[others], share


def make_up_pictures(root):
    """Three classes of unequal size. The folder gets its name only when it is whole."""
    rng, unfinished = random.Random(0), root.with_name(f"{root.name}.unfinished")
    for shape, count in {"ellipse": 80, "rectangle": 32, "line": 16}.items():
        (unfinished / shape).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image = Image.new("RGB", (64, 64))
            box = [rng.randint(8, 20), rng.randint(8, 20), rng.randint(44, 56), rng.randint(44, 56)]
            getattr(ImageDraw.Draw(image), shape)(box, fill=tuple(rng.randint(128, 255) for _ in range(3)), width=3)
            image.save(unfinished / shape / f"{number}.jpg")
    unfinished.rename(root)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder of JPEGs for each class")
    parser.add_argument("--output", type=Path, default="image-classifier", help="for checkpoints and weights.pt")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    if not options.folder.exists():
        make_up_pictures(options.folder)

    torch.manual_seed(0)
    dataset = ImageFolder(options.folder, augment)
    if not dataset.paths:
        parser.error(f"{options.folder} has no JPEGs in class folders")
    sizes = Counter(dataset.labels)
    sampler = WeightedRandomSampler([1 / sizes[label] for label in dataset.labels], len(dataset))
    loader = DataLoader(dataset, batch_size=16, sampler=sampler, collate_fn=mixup, num_workers=options.workers)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(16 * 7 * 7, len(dataset.classes))),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(loader))
    criterion = nn.CrossEntropyLoss()

    store = CheckpointStore(options.output / "checkpoints")
    run = {"data": loader, "model": model, "optimizer": optimizer, "scheduler": scheduler, "random": GlobalRandom()}
    checkpoint = store.restore(run)
    step = checkpoint.step if checkpoint else 0

    for epoch in range(loader.epoch, options.epochs):
        for images, labels, other_labels, share in loader:
            scores = model(images)
            loss = share * criterion(scores, labels) + (1 - share) * criterion(scores, other_labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            step += 1
            if step % 4 == 0:
                store.save(step, run)
                print(f"epoch {epoch}, step {step}, loss {loss.item():.3f}")
    torch.save(model.state_dict(), options.output / "weights.pt")


if __name__ == "__main__":
    main()
