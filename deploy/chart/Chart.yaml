apiVersion: v2
name: gpumemd
description: Shows where GPU memory goes, on every GPU node.
type: application
version: 0.2.0
appVersion: 0.2.0
