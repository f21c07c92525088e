apiVersion: v2
name: gpumemd
description: Shows where GPU memory goes, on every GPU node.
type: application
version: 0.1.1
appVersion: 0.1.1
